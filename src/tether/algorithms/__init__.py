"""The algorithms, one to a file, and the contract that they implement."""
