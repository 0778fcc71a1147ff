# Eq. 7 as printed.
grouping: sum
