"""From sums to solutions. `driver.py` chooses among the methods, which have a file each."""
