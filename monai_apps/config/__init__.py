"""Bundle lookup, validated settings, and the initialization of bundle runs."""
