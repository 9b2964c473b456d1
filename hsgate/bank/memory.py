"""What an adapter is given: the parts of a bank, as its caller sees it."""

from dataclasses import dataclass

from hsgate.bank.documents import Documents
from hsgate.bank.listing import Listing
from hsgate.bank.order import Order
from hsgate.bank.polls import Operations
from hsgate.bank.retain import Retains, Uploads


@dataclass(frozen=True, kw_only=True)
class Memory:
    retains: Retains
    uploads: Uploads
    documents: Documents
    listing: Listing
    operations: Operations
    order: Order
