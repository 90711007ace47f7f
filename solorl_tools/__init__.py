"""The commands: sweep, report, migrate, import, record and goals. A tool may import a script, never the reverse."""
