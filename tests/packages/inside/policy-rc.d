#!/bin/sh
# No service may start in a scratch root.
exit 101
