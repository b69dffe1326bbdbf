"""`anyreduce bench`: ranks measure, and a pure function judges what they found."""
