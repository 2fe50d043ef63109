//! The launchers that Iris knows, and those that it does not.

use crate::support::{Program, Running, greet, iris_command, job_name, program, settings};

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

const FLUX: &str =
    "FLUX_TASK_RANK={r} FLUX_TASK_LOCAL_ID={r} FLUX_JOB_SIZE=2 FLUX_JOB_NNODES=1 FLUX_JOB_ID={job}";
const PALS: &str = "PALS_RANKID={r} PALS_LOCAL_RANKID={r} PALS_LOCAL_SIZE=2 PALS_APID={job}";
const KUBEFLOW: &str = "PET_NODE_RANK={r} PET_NNODES=2 PET_MASTER_ADDR=127.0.0.1 PET_MASTER_PORT={job}";

const BY_HAND: &str = "RANK={r} WORLD_SIZE=2 MASTER_ADDR=master.invalid MASTER_PORT={job}";

/// One task of a step on four hosts.
const OUTER_SRUN: &str =
    "SLURM_PROCID=3 SLURM_LOCALID=0 SLURM_NTASKS=4 SLURM_NNODES=4 SLURM_JOB_ID=1 SLURM_STEP_ID=0";

/// The header of the file that `PALS_APINFO` names.
fn pals_file(ranks: u32, hosts: u32) -> tempfile::NamedTempFile {
    let mut words = [0_u32; 40];
    (words[0], words[20], words[26]) = (5, ranks, hosts);
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, words.map(u32::to_ne_bytes).as_flattened()).unwrap();
    file
}

#[test]
fn each_launchers_variables_make_a_world() {
    let program = program(greet);
    let nested = [TORCHRUN, OPEN_MPI, MPICH].map(|inner| format!("{OUTER_SRUN} {inner}"));
    let file = pals_file(2, 1);
    let combined = [
        format!("{SRUN} PMIX_RANK={{r}} PALS_RANKID={{r}}"),
        format!("{FLUX} PMI_RANK={{r}} PMI_SIZE=2 PALS_RANKID={{r}}"),
        format!("{PALS} PMI_RANK={{r}} PMI_SIZE=2"),
        format!("{PALS} PMIX_RANK={{r}} PALS_APINFO={}", file.path().display()),
        format!("{TORCHRUN} PET_NNODES=1:4"),
        format!("{TORCHRUN} PET_NNODES=1 PET_NPROC_PER_NODE=2"),
    ];
    let alone = [TORCHRUN, OPEN_MPI, MPICH, SRUN, FLUX, KUBEFLOW, BY_HAND];
    for variables in alone.into_iter().chain(nested.iter().chain(&combined).map(String::as_str)) {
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
    let one_of_one = [
        "PET_NODE_RANK=0 PET_NNODES=1",
        "HOROVOD_RANK=0 HOROVOD_SIZE=1",
        "PET_NNODES=1:1 RANK=0 WORLD_SIZE=1",
        "PET_NNODES=1 PET_NPROC_PER_NODE=1 RANK=0 WORLD_SIZE=1",
        "LOCAL_RANK=0",
        "MP_PROCS=2",
    ];
    for variables in
        [batch_script, "RANK=3", "WORLD_SIZE=8", "RANK= WORLD_SIZE="].into_iter().chain(one_of_one)
    {
        start(&program, variables).expect(0, &["rank 0 of [0]"]);
    }
}

#[test]
fn one_of_many_that_cannot_find_the_others_is_refused() {
    let program = program(greet);
    for (variables, evidence) in [
        ("MV2_COMM_WORLD_RANK=0 MV2_COMM_WORLD_SIZE=2", "MV2_COMM_WORLD_SIZE is 2"),
        ("JSM_NAMESPACE_RANK=0 JSM_NAMESPACE_SIZE=6", "JSM_NAMESPACE_SIZE is 6"),
        ("PMI_RANK=1", "PMI_RANK is 1"),
        ("WORLD_SIZE=2 LOCAL_RANK=0", "WORLD_SIZE is 2"),
        ("WORLD_SIZE=2 LOCAL_RANK=1", "WORLD_SIZE is 2"),
        ("RANK=1 LOCAL_RANK=1 LOCAL_WORLD_SIZE=2", "LOCAL_WORLD_SIZE is 2"),
        ("SLURM_PROCID=1", "SLURM_PROCID is 1"),
        ("MP_CHILD=0 MP_PROCS=2", "MP_PROCS is 2"),
        ("MP_CHILD=1 MP_PROCS=2", "MP_PROCS is 2"),
        ("IRIS_WORLD_SIZE=4", "IRIS_WORLD_SIZE is 4"),
        ("PET_NNODES=2:4", "PET_NNODES is 2:4"),
        ("PMIX_RANK=0 PMIX_NAMESPACE=job", "PMIX_RANK is 0, but the number of ranks is unknown"),
        ("PALS_RANKID=0 PALS_LOCAL_SIZE=2 PALS_APINFO=/absent", "cannot read PALS_APINFO, /absent"),
        ("PMI_ID=0 PMI_PORT=no-port", "PMI_PORT, no-port, gave no answer"),
    ] {
        start(&program, variables).expect(1, &[evidence, "iris run -n 1"]);
        let pairs = variables.split(' ').map(|pair| pair.split_once('=').unwrap());
        Running::start(program.under_iris_run(1).envs(pairs)).expect(0, &["rank 0 of [0]"]);
    }
}

#[test]
fn several_hosts_and_bad_variables_are_refused_by_name() {
    let program = program(greet);
    let hosts = "more than one host";
    if !cfg!(feature = "mpi") {
        let file = pals_file(4, 2);
        let pals = format!("PALS_RANKID=0 PALS_APINFO={}", file.path().display());
        for (variables, [launcher, evidence]) in [
            (OUTER_SRUN, ["srun", "SLURM_NNODES is 4"]),
            (
                "OMPI_COMM_WORLD_RANK=0 OMPI_COMM_WORLD_SIZE=8192 OMPI_COMM_WORLD_LOCAL_SIZE=8",
                ["Open MPI", "is 8 "],
            ),
            ("PMI_RANK=0 PMI_SIZE=4 MPI_LOCALNRANKS=1", ["MPICH", "MPI_LOCALNRANKS is 1"]),
            (
                "FLUX_TASK_RANK=0 FLUX_JOB_SIZE=4 FLUX_JOB_NNODES=2 PMI_RANK=0 PMI_SIZE=4",
                ["Flux", "NNODES is 2"],
            ),
            (&pals, ["PALS", "the number of hosts is 2 on rank 0 of 4"]),
        ] {
            start(&program, variables).expect(1, &[launcher, hosts, evidence, "feature `mpi`"]);
        }
    }
    for (variables, parts) in [
        ("RANK=0 WORLD_SIZE=16 LOCAL_WORLD_SIZE=8", ["torchrun", hosts, "LOCAL_WORLD_SIZE is 8"]),
        ("RANK=9 WORLD_SIZE=16 LOCAL_RANK=1", ["torchrun", "LOCAL_RANK is 1", "with mpirun or srun"]),
        ("PET_NODE_RANK=0 PET_NNODES=2 PET_MASTER_ADDR=job-node-0", ["Kubeflow", hosts, "MPIJob"]),
        ("RANK=0 WORLD_SIZE=2 PET_NNODES=2 MASTER_ADDR=job-master-0", ["Kubeflow", hosts, "MPIJob"]),
        ("RANK=0 WORLD_SIZE=257", ["torchrun", "WORLD_SIZE is 257", "1 to 256"]),
        ("RANK=-1 WORLD_SIZE=2", ["torchrun", "RANK is \"-1\"", "whole number"]),
        ("RANK=2 WORLD_SIZE=2", ["torchrun", "RANK is 2", "WORLD_SIZE is only 2"]),
        ("RANK=0 WORLD_SIZE=100000", ["torchrun", "WORLD_SIZE is 100000", "1 to 256"]),
    ] {
        start(&program, variables).expect(1, &parts);
    }
}

#[test]
fn a_pod_that_lacks_torchrun_is_refused() {
    let program = program(greet);
    let pod = [("PET_NNODES", "1"), ("PET_NPROC_PER_NODE", "2"), ("WORLD_SIZE", "2"), ("RANK", "0")];
    Running::start(program.under(&[]).envs(pod)).expect(1, &["Kubeflow pod", "torchrun --no-python"]);
    Running::start(program.under_iris_run(2).envs(pod)).expect(0, &["rank 1 of [0, 1]"]);
}

#[test]
fn a_rank_that_may_be_alone_in_its_pod_is_warned() {
    let program = program(|| iris::init().map(drop));
    let is_warned = |variables: &str| {
        let variables = format!("{} {variables} IRIS_TIMEOUT=600ms", BY_HAND.replace("{r}", "1"));
        start(&program, &variables).expect(1, &["rank 0 did not reach init()"]).contains("separate pods")
    };
    assert!(is_warned(""));
    assert!(!is_warned("LOCAL_RANK=1"));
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

const MPIRUN: &[&str] = &["mpirun", "--oversubscribe", "-n", "3"];
const AS_ROOT: &[(&str, &str)] = &[("OMPI_ALLOW_RUN_AS_ROOT", "1"), ("OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1")];
const MPIEXEC: &[&str] = &["mpiexec.hydra", "-n", "3"];

/// Runs a rank in a PID namespace of its own, as a container runtime does.
const UNSHARE: &[&str] = &["unshare", "--map-current-user", "--pid", "--kill-child", "--mount-proc"];

#[test]
#[ignore = "needs mpirun"]
fn mpirun_starts_a_world() {
    check_real_launcher(MPIRUN, AS_ROOT);
}

/// Without Open MPI's own variables, mpirun is a launcher that speaks only PMIx.
#[test]
#[ignore = "needs mpirun"]
fn a_pmix_server_is_asked_for_the_size() {
    let hidden = ["env", "-u", "OMPI_COMM_WORLD_RANK", "-u", "OMPI_COMM_WORLD_SIZE"];
    check_real_launcher(&[MPIRUN, &hidden].concat(), AS_ROOT);
}

#[test]
#[ignore = "needs MPICH"]
fn mpich_starts_a_world() {
    check_real_launcher(MPIEXEC, &[]);
    check_real_launcher(&[MPIEXEC, &["-pmi-port"]].concat(), &[]);
}

/// Rank 0 has the same variables as the only rank of a job.
#[cfg(not(feature = "mpi"))]
#[test]
#[ignore = "needs MPICH"]
fn mpich_with_a_port_on_two_hosts_is_not_taken_for_one() {
    let launcher =
        ["mpiexec.hydra", "-pmi-port", "-launcher", "fork", "-hosts", "localhost,127.0.0.1", "-n", "2"];
    let (status, output) = Running::start(&mut program(greet).under(&launcher)).finish();
    assert!(!status.success() && !output.contains("of [0]"), "{output}");
    crate::support::assert_mentions(output, &["more than one host (MPI_LOCALNRANKS is 1"]);
}

#[test]
#[ignore = "needs mpirun, MPICH and user namespaces"]
fn each_rank_may_have_a_pid_namespace() {
    check_real_launcher(&[MPIRUN, UNSHARE].concat(), AS_ROOT);
    check_real_launcher(&[MPIEXEC, UNSHARE].concat(), &[]);
}

/// Rank 0 has the only sockets, so after it has gone the others must watch each other.
#[test]
#[ignore = "needs user namespaces"]
fn a_death_is_noticed_across_pid_namespaces() {
    let program = program(|| {
        let ctx = iris::init_with(settings())?;
        let flag = ctx.zeros::<u32>(1)?;
        while ctx.rank().index() != 0 && flag.to_vec()? == [0] {
            std::thread::sleep(std::time::Duration::from_millis(10));
        }
        Ok(())
    });
    let start = |rank: &str| {
        let variables = [("IRIS_RANK", rank), ("IRIS_WORLD_SIZE", "3"), ("IRIS_JOB", &job_name())];
        Running::start(program.under(UNSHARE).envs(variables))
    };
    let [first, survivor, victim] = ["0", "1", "2"].map(start);
    first.expect(0, &[]);
    drop(victim);
    survivor.expect(1, &["error: rank 2 died"]);
}

#[test]
#[ignore = "needs torchrun"]
fn torchrun_starts_a_world() {
    check_real_launcher(
        &["torchrun", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=3", "--no-python"],
        &[],
    );
}
