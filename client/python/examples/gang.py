"""Runs a gang of 2 nodes in one block, and prints its output as it comes.

With `rackem dev` running and its `export` line pasted: `python client/python/examples/gang.py`
"""

import sys

import rackem

REPORT = "echo rank $RANK: block $RACKEM_BLOCK, channel $RACKEM_IMEX_CHANNEL"

with rackem.Client() as client:
    job_id = client.submit(["sh", "-c", REPORT], nodes=2, segment=2, time="5m")
    for line in client.logs(job_id, follow=True):
        print(line)
    job = client.wait(job_id)

print(f"job {job.id} {job.state}")
sys.exit(job.exit_code)
