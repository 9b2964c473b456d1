"""`hsgate COMMAND`: a client of the admin API."""
