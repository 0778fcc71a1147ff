# Three clean branches.
states: [clean, clean, clean]
