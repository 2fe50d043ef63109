//! The launchers that Iris knows, and their variables.

use std::net::IpAddr;

use super::{IRIS_JOB, IRIS_RANK, IRIS_WORLD_SIZE, JobSize, first_set, pals, pmi, pmix, variable};

/// The variables that one launcher sets. In each list, the first variable that is set counts.
pub(super) struct Launcher {
    pub name: &'static str,
    pub rank: &'static [&'static str],
    pub world_size: &'static [&'static str],
    pub local_rank: &'static [&'static str],
    pub local_size: &'static [&'static str],
    pub hosts: &'static [&'static str],
    /// Together, those of these variables that are set tell this job from any other on the host.
    pub job: &'static [&'static str],
    /// What must also hold for the variables to be this launcher's.
    pub condition: fn() -> bool,
    /// Why the other ranks will never come, if the variables show that.
    pub obstacle: fn() -> Option<&'static str>,
    /// Finds the world's size if no variable has it, or says why it cannot.
    pub ask_size: Option<fn() -> Result<JobSize, String>>,
    /// If MPI cannot find its ranks, how to start them so that it can.
    pub instead_for_mpi: Option<&'static str>,
}

const DEFAULTS: Launcher = Launcher {
    name: "",
    rank: &[],
    world_size: &[],
    local_rank: &[],
    local_size: &[],
    hosts: &[],
    job: &[],
    condition: || true,
    obstacle: || None,
    ask_size: None,
    instead_for_mpi: None,
};

const TORCHRUN: &str = "torchrun";

/// The pods of a PyTorchJob or a TrainJob. Their variables are meant for torchrun, which sets `LOCAL_RANK`.
const KUBEFLOW: Launcher = Launcher {
    name: "Kubeflow",
    rank: &["RANK", "PET_NODE_RANK"],
    world_size: &["WORLD_SIZE", "PET_NNODES"],
    job: &["MASTER_ADDR", "MASTER_PORT", "PET_MASTER_ADDR", "PET_MASTER_PORT"],
    instead_for_mpi: Some("as an MPIJob, or with Kubeflow Trainer's MPI runtime"),
    ..DEFAULTS
};

/// The launchers in their usual order of nesting, innermost first. The order decides when the processes' ancestry
/// cannot. A launcher that also sets another's variables comes before that other one.
pub(super) const LAUNCHERS: [Launcher; 11] = [
    Launcher {
        name: "iris run",
        rank: &[IRIS_RANK],
        world_size: &[IRIS_WORLD_SIZE],
        job: &[IRIS_JOB],
        instead_for_mpi: Some("with mpirun or srun"),
        ..DEFAULTS
    },
    Launcher { condition: || is_one_of_several_pods() && is_master_on_loopback(), ..KUBEFLOW },
    // Each pod has a network of its own, and so counts as a host.
    Launcher { condition: is_one_of_several_pods, hosts: &["PET_NNODES"], ..KUBEFLOW },
    Launcher {
        name: TORCHRUN,
        rank: &["RANK"],
        world_size: &["WORLD_SIZE"],
        local_rank: &["LOCAL_RANK"],
        local_size: &["LOCAL_WORLD_SIZE"],
        job: &["MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT"],
        obstacle: pod_without_torchrun,
        instead_for_mpi: Some("with mpirun or srun"),
        ..DEFAULTS
    },
    Launcher {
        name: "Open MPI",
        rank: &["OMPI_COMM_WORLD_RANK"],
        world_size: &["OMPI_COMM_WORLD_SIZE"],
        local_rank: &["OMPI_COMM_WORLD_LOCAL_RANK"],
        local_size: &["OMPI_COMM_WORLD_LOCAL_SIZE"],
        job: &["PMIX_NAMESPACE", "PMIX_SERVER_TMPDIR"],
        ..DEFAULTS
    },
    Launcher {
        name: "Flux",
        rank: &["FLUX_TASK_RANK"],
        world_size: &["FLUX_JOB_SIZE"],
        local_rank: &["FLUX_TASK_LOCAL_ID"],
        hosts: &["FLUX_JOB_NNODES"],
        // An id is unique only within one instance of Flux.
        job: &["FLUX_JOB_ID", "FLUX_URI"],
        ..DEFAULTS
    },
    Launcher {
        name: "PALS",
        rank: &["PALS_RANKID"],
        world_size: &["PMI_SIZE"],
        local_rank: &["PALS_LOCAL_RANKID"],
        local_size: &["PALS_LOCAL_SIZE", "PMI_LOCAL_SIZE"],
        job: &["PALS_APID"],
        // On a Cray, srun sets some of these too.
        condition: || variable("SLURM_STEP_ID").is_none(),
        ask_size: Some(pals::job_size),
        ..DEFAULTS
    },
    Launcher {
        name: "MPICH",
        rank: &["PMI_RANK"],
        world_size: &["PMI_SIZE"],
        local_rank: &["MPI_LOCALRANKID"],
        local_size: &["MPI_LOCALNRANKS"],
        // `srun --mpi=pmi2` sets the PMI variables too, but not the local ones.
        hosts: &["SLURM_STEP_NUM_NODES"],
        ..DEFAULTS
    },
    // `mpiexec -pmi-port`
    Launcher {
        name: "MPICH",
        rank: &["PMI_ID"],
        local_rank: &["MPI_LOCALRANKID"],
        local_size: &["MPI_LOCALNRANKS"],
        job: &["PMI_PORT"],
        condition: || variable("PMI_PORT").is_some(),
        ask_size: Some(pmi::job_size),
        ..DEFAULTS
    },
    Launcher {
        name: "srun",
        rank: &["SLURM_PROCID"],
        world_size: &["SLURM_STEP_NUM_TASKS", "SLURM_NTASKS"],
        local_rank: &["SLURM_LOCALID"],
        hosts: &["SLURM_STEP_NUM_NODES", "SLURM_NNODES"],
        job: &["SLURM_JOB_ID", "SLURM_STEP_ID"],
        // A batch script has the variables of task 0 of its whole allocation, but is in no step and alone.
        condition: || variable("SLURM_JOB_ID").is_none() || variable("SLURM_STEP_ID").is_some(),
        ..DEFAULTS
    },
    Launcher {
        name: "a PMIx launcher",
        rank: &["PMIX_RANK"],
        job: &["PMIX_NAMESPACE", "PMIX_SERVER_TMPDIR"],
        ask_size: Some(pmix::job_size),
        ..DEFAULTS
    },
];

/// Where no launcher above is complete, a value above 0 in one of these says that the process is one of many.
/// `RANK` is too common a name for that.
pub(super) const RANK_VARIABLES: &[&str] = &[
    IRIS_RANK,
    "ALPS_APP_PE",
    "FLUX_TASK_RANK",
    "HOROVOD_RANK",
    "JSM_NAMESPACE_RANK",
    "LOCAL_RANK",
    "MP_CHILD",
    "MPI_LOCALRANKID",
    "MV2_COMM_WORLD_RANK",
    "OMPI_COMM_WORLD_RANK",
    "PET_NODE_RANK",
    "PMI_ID",
    "PMI_RANK",
    "SLURM_PROCID",
];

/// A value above 1 in one of these says the same. Slurm's sizes are left out, since a batch script has them too.
pub(super) const SIZE_VARIABLES: &[&str] = &[
    IRIS_WORLD_SIZE,
    "FLUX_JOB_SIZE",
    "HOROVOD_SIZE",
    "JSM_NAMESPACE_SIZE",
    "LOCAL_WORLD_SIZE",
    "MPI_LOCALNRANKS",
    "MV2_COMM_WORLD_SIZE",
    "OMPI_COMM_WORLD_SIZE",
    "PET_NNODES",
    "PMI_SIZE",
];

/// Pairs of a size and a rank. A user's shell may have such a size too, so it counts only if the rank is set.
pub(super) const SIZES_WITH_A_RANK: &[(&str, &str)] =
    &[("MP_PROCS", "MP_CHILD"), ("WORLD_SIZE", "LOCAL_RANK")];

/// The most pods of the job, if this process is in one and torchrun did not start it. `PET_NNODES` may be a range, `1:4`.
fn pods_without_torchrun() -> Option<String> {
    let pods = variable("PET_NNODES").filter(|_| variable("LOCAL_RANK").is_none())?;
    pods.rsplit(':').next().map(String::from)
}

fn is_one_of_several_pods() -> bool {
    pods_without_torchrun().is_some_and(|pods| pods != "1")
}

fn pod_without_torchrun() -> Option<&'static str> {
    (pods_without_torchrun().is_some() && variable("PET_NPROC_PER_NODE").is_some()).then_some(
        "PET_NPROC_PER_NODE is set and LOCAL_RANK is not, so this is a Kubeflow pod in which nothing starts the other \
         ranks. Make the pod's command `torchrun --no-python PROGRAM` or `iris run -n N PROGRAM`",
    )
}

/// A sentence for the warning that ranks have not come to `init`, or nothing. Pods that have only `RANK`, `WORLD_SIZE`
/// and the master's address look just like ranks that were started by hand on one host.
pub(crate) fn likely_cause_of_absence(launcher: &str) -> &'static str {
    let may_be_apart =
        variable("LOCAL_RANK").is_none() && variable("MASTER_ADDR").is_some() && !is_master_on_loopback();
    if launcher == TORCHRUN && may_be_apart {
        ". MASTER_ADDR is set and LOCAL_RANK is not, so the ranks are probably in separate pods or on separate hosts. \
         Iris does not connect to MASTER_ADDR: between hosts it uses MPI, so start them with mpirun, srun or an MPIJob"
    } else {
        ""
    }
}

/// Whether the master's address is a loopback one, which means that all pods share one network.
fn is_master_on_loopback() -> bool {
    let is_loopback =
        |name: &str| name == "localhost" || name.parse().is_ok_and(|ip: IpAddr| ip.is_loopback());
    first_set(&["MASTER_ADDR", "PET_MASTER_ADDR"]).is_some_and(|(_, address)| is_loopback(&address))
}
