"""An executor for tests of studies, which spares them the start-up of a child process."""

import io
from concurrent.futures import Future

from tether.envs.workers.child_process import unpack_job


class InProcessExecutor:
    """Does each job in this process as soon as it is submitted, and keeps the jobs in a list."""

    def __init__(self):
        self.jobs = []

    def submit(self, _, pickled_job):
        job = unpack_job(io.BytesIO(pickled_job))
        self.jobs.append(job)
        future = Future()
        future.set_result(job())
        return future
