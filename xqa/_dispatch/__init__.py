"""From a call to the core: its fields, arrays of other libraries, and the choice of implementation."""
