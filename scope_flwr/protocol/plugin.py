"""The plug-in's fields. They are public: docs/plugin.md lists them."""

SITE = "scope-site"
ACCURACY = "scope-accuracy"
MOMENTS = "scope-moments"
TARGETS = "scope-targets"
