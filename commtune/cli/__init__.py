"""Arguments in, tables out. Commands import what they need when they run."""
