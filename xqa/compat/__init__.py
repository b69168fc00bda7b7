"""Other libraries' decode calls, with their signatures and meanings, served by xqa."""
