"""Caffe's and SINGA's jobs, snapshots and logs, translated to and from our own."""
