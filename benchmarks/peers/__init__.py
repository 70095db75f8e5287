"""Other runtimes on the same work. None of them is a dependency: docs/performance.md says how to get each."""
