//! torchrun, Open MPI, MPICH and srun.

use crate::support::{Program, Running, greet, iris_command, job_name, program};

/// Starts a process with `variables`, written as in a shell, in which `{job}` is this test's own job.
fn start(program: &Program, variables: &str) -> Running {
    let pairs = variables.split_whitespace().map(|pair| pair.split_once('=').unwrap());
    Running::start(
        program.under(&[]).envs(pairs.map(|(name, value)| (name, value.replace("{job}", &job_name())))),
    )
}

const TORCHRUN: &str = "RANK={r} LOCAL_RANK={r} WORLD_SIZE=2 LOCAL_WORLD_SIZE=2 TORCHELASTIC_RUN_ID={job}";
const OPEN_MPI: &str = "OMPI_COMM_WORLD_RANK={r} OMPI_COMM_WORLD_LOCAL_RANK={r} OMPI_COMM_WORLD_SIZE=2 \
                        OMPI_COMM_WORLD_LOCAL_SIZE=2 PMIX_NAMESPACE={job}";
const MPICH: &str = "PMI_RANK={r} MPI_LOCALRANKID={r} PMI_SIZE=2 MPI_LOCALNRANKS=2";
const SRUN: &str = "SLURM_PROCID={r} SLURM_LOCALID={r} SLURM_NTASKS=2 SLURM_STEP_NUM_NODES=1 SLURM_JOB_ID={job} SLURM_STEP_ID=0";

/// One task of a step on four hosts.
const OUTER_SRUN: &str =
    "SLURM_PROCID=3 SLURM_LOCALID=0 SLURM_NTASKS=4 SLURM_NNODES=4 SLURM_JOB_ID=1 SLURM_STEP_ID=0";

#[test]
fn each_launchers_variables_make_a_world() {
    let program = program(greet);
    let nested = [TORCHRUN, OPEN_MPI, MPICH].map(|inner| format!("{OUTER_SRUN} {inner}"));
    for variables in [TORCHRUN, OPEN_MPI, MPICH, SRUN].into_iter().chain(nested.iter().map(String::as_str)) {
        let [first, second] = ["0", "1"].map(|rank| start(&program, &variables.replace("{r}", rank)));
        first.expect(0, &["rank 0 of [0, 1]"]);
        second.expect(0, &["rank 1 of [0, 1]"]);
    }
}

#[test]
fn the_innermost_launcher_wins_even_inside_iris_run() {
    let srun = r#"for r in 0 1; do SLURM_PROCID=$r SLURM_NTASKS=2 "$@" & done; wait"#;
    let mut command = program(greet).under(&[&iris_command(), "run", "-n", "1", "sh", "-c", srun, "sh"]);
    Running::start(&mut command).expect(0, &["rank 0 of [0, 1]", "rank 1 of [0, 1]"]);
}

#[test]
fn variables_that_no_launcher_set_leave_a_process_alone() {
    let program = program(greet);
    let batch_script = "SLURM_PROCID=0 SLURM_LOCALID=0 SLURM_NTASKS=8 SLURM_JOB_ID=1";
    for variables in [batch_script, "RANK=3", "WORLD_SIZE=8", "RANK= WORLD_SIZE="] {
        start(&program, variables).expect(0, &["rank 0 of [0]"]);
    }
}

#[test]
fn several_hosts_and_bad_variables_are_refused_by_name() {
    let program = program(greet);
    let hosts = "more than one host";
    if !cfg!(feature = "mpi") {
        for (variables, [launcher, evidence]) in [
            (OUTER_SRUN, ["srun", "SLURM_NNODES is 4"]),
            (
                "OMPI_COMM_WORLD_RANK=0 OMPI_COMM_WORLD_SIZE=8192 OMPI_COMM_WORLD_LOCAL_SIZE=8",
                ["Open MPI", "is 8 "],
            ),
            ("PMI_RANK=0 PMI_SIZE=4 MPI_LOCALNRANKS=1", ["MPICH", "MPI_LOCALNRANKS is 1"]),
        ] {
            start(&program, variables).expect(1, &[launcher, hosts, evidence, "feature `mpi`"]);
        }
    }
    for (variables, parts) in [
        ("RANK=0 WORLD_SIZE=16 LOCAL_WORLD_SIZE=8", ["torchrun", hosts, "LOCAL_WORLD_SIZE is 8"]),
        ("RANK=9 WORLD_SIZE=16 LOCAL_RANK=1", ["torchrun", "LOCAL_RANK is 1", "with mpirun or srun"]),
        ("RANK=0 WORLD_SIZE=257", ["torchrun", "WORLD_SIZE is 257", "1 to 256"]),
        ("RANK=-1 WORLD_SIZE=2", ["torchrun", "RANK is \"-1\"", "whole number"]),
        ("RANK=2 WORLD_SIZE=2", ["torchrun", "RANK is 2", "WORLD_SIZE is only 2"]),
        ("RANK=0 WORLD_SIZE=100000", ["torchrun", "WORLD_SIZE is 100000", "1 to 256"]),
    ] {
        start(&program, variables).expect(1, &parts);
    }
}

/// Two jobs at once, so that each must be told from the other.
fn check_real_launcher(launcher: &[&str], variables: &[(&str, &str)]) {
    let program = program(greet);
    // Open MPI 4's launchers race to create a session folder that they share.
    let folders = [(); 2].map(|()| tempfile::tempdir().unwrap());
    let start = |folder| {
        Running::start(program.under(launcher).envs(variables.iter().copied()).env("TMPDIR", folder))
    };
    for job in folders.each_ref().map(|folder| start(folder.path())) {
        job.expect(0, &["rank 0 of [0, 1, 2]", "rank 1 of [0, 1, 2]", "rank 2 of [0, 1, 2]"]);
    }
}

#[test]
#[ignore = "needs mpirun"]
fn mpirun_starts_a_world() {
    let in_a_container = [("OMPI_ALLOW_RUN_AS_ROOT", "1"), ("OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1")];
    check_real_launcher(&["mpirun", "--oversubscribe", "-n", "3"], &in_a_container);
}

#[test]
#[ignore = "needs torchrun"]
fn torchrun_starts_a_world() {
    check_real_launcher(
        &["torchrun", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=3", "--no-python"],
        &[],
    );
}
