"""asv's benchmark directory. asv imports it as the top-level package `asv_suite`, in the process that runs a commit.

In gatbench's own repository that process imports the commit's gatbench, which may be older than this package. These
modules therefore import only names that every release has, and receive their instructions as JSON.
"""
