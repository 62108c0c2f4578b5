"""The match head, which learns the weight and the information of another matcher's matches."""
