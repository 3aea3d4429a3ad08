"""The language server: `check` on an editor's unsaved buffers."""
