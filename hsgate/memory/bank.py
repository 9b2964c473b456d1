"""What an adapter is given: the parts of a bank, as its caller sees it."""

from dataclasses import dataclass

from hsgate.memory.documents import Documents
from hsgate.memory.listing import Listing
from hsgate.memory.operations import Operations
from hsgate.memory.order import Order
from hsgate.memory.retains import Retains
from hsgate.memory.uploads import Uploads


@dataclass(frozen=True, kw_only=True)
class Memory:
    retains: Retains
    uploads: Uploads
    documents: Documents
    listing: Listing
    operations: Operations
    order: Order
