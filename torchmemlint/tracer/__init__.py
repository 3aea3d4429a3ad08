"""Runs inside the traced process and writes a capture.

Everything here imports only torch, the standard library and its siblings by relative name, because the
package is also loaded by path into environments that have no torchmemlint. Importing this module or
`settings` does not import torch; `session.Session` does.
"""
