"""zerorng inside Transformers, Accelerate, Lightning and Fabric. See docs/frameworks.md.

Import the module that you need, such as `zerorng.integrations.lightning`. This package imports no framework.
"""
