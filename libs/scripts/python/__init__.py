"""The parts of a generated script. Imports between them are dropped when they are joined."""
