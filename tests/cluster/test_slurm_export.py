"""The batch script's variables reach the nodes, also where sbatch is told to pass on few of the user's."""

from tests.cluster import test_slurm

pytestmark, slurm = test_slurm.pytestmark, test_slurm.slurm


def test_the_nodes_learn_of_each_other_under_a_narrow_export(slurm, tmp_path):
    launcher, log = tmp_path / "launcher", tmp_path / "log"
    launcher.write_text('#!/bin/sh\necho "nodes=$NODES folder=$PLAINLOOP_JOB_FOLDER"\n')
    launcher.chmod(0o755)
    export = f"--export=SLURM_CONF,PATH,HEAD,LAUNCHER={launcher}"
    job_id = slurm("sbatch", "--parsable", "--output", log, export, "launch/slurm.sbatch")
    assert slurm.end_of(job_id) == ("COMPLETED", 0), log.read_text()
    assert "nodes=1 folder=/" in log.read_text()
