# Three mixed branches, each with its own pairs.
states: [mixed, mixed, mixed]
