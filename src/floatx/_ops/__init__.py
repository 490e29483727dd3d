"""A module or package for each verb. Arguments are checked here, once, for both back ends."""
