"""The only code that imports pandapower, OpenDSS or mosaik, and lazily."""
