//! The few calls of Open MPI's C interface that Iris is compared with, from the library that `mpirun` uses.

use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::process::Command;
use std::ptr::null_mut;

use libloading::os::unix::{Library, RTLD_GLOBAL, RTLD_NOW};

/// A communicator, a type or an operation. In Open MPI each is the address of one of the library's variables.
type Handle = *mut c_void;
type Data = *mut f32;

/// `mpirun` for `ranks` processes that talk through shared memory.
pub fn mpirun(ranks: usize) -> Command {
    let mut command = Command::new("mpirun");
    command.args(["-n", &ranks.to_string(), "--mca", "pml", "ob1", "--mca", "btl", "self,vader"]);
    command
}

/// The collectives that both libraries have. The root is rank 0.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Collective {
    AllReduce,
    ReduceScatter,
    AllGather,
    AllToAll,
    Broadcast,
    Reduce,
}

impl Collective {
    /// The lengths of the source and the destination, if the whole array has `count` elements.
    pub fn lengths(self, count: usize, ranks: usize) -> [usize; 2] {
        match self {
            Self::ReduceScatter => [count, count / ranks],
            Self::AllGather => [count / ranks, count],
            _ => [count; 2],
        }
    }

    /// Makes this call in Iris.
    #[inline]
    pub fn in_iris(
        self,
        group: &iris::prelude::Group,
        src: &impl iris::AsSpan<f32>,
        dst: &impl iris::AsSpan<f32>,
        op: iris::prelude::ReduceOp,
    ) -> iris::Result<()> {
        match self {
            Self::AllReduce => group.all_reduce(src, dst, op),
            Self::ReduceScatter => group.reduce_scatter(src, dst, op),
            Self::AllGather => group.all_gather(src, dst),
            Self::AllToAll => group.all_to_all(src, dst),
            Self::Broadcast => group.broadcast(src, dst, group.ranks()[0]),
            Self::Reduce => group.reduce(src, dst, op, group.ranks()[0]),
        }
    }
}

/// One of MPI's reductions.
#[derive(Clone, Copy)]
pub struct Op(Handle);

/// `MPI_COMM_WORLD`, for `f32`. A failed call aborts the job, as is MPI's default.
pub struct Mpi {
    library: Library,
    world: Handle,
    float: Handle,
    all_reduce: Reduction,
    reduce_scatter: Reduction,
    all_gather: Exchange,
    all_to_all: Exchange,
    broadcast: unsafe extern "C" fn(Data, c_int, Handle, c_int, Handle) -> c_int,
    reduce: unsafe extern "C" fn(Data, Data, c_int, Handle, Handle, c_int, Handle) -> c_int,
    ranks: usize,
}

type Reduction = unsafe extern "C" fn(Data, Data, c_int, Handle, Handle, Handle) -> c_int;
type Exchange = unsafe extern "C" fn(Data, c_int, Handle, Data, c_int, Handle, Handle) -> c_int;

impl Mpi {
    /// Joins the job of `ranks` that `mpirun` started. Call it at most once in a process.
    pub fn start(ranks: usize) -> Result<Self, libloading::Error> {
        // SAFETY: these are the types that mpi.h declares for Open MPI 3 to 5, whose library has this name.
        unsafe {
            let library = Library::open(Some("libmpi.so.40"), RTLD_NOW | RTLD_GLOBAL)?;
            library.get::<unsafe extern "C" fn(Handle, Handle) -> c_int>("MPI_Init")?(null_mut(), null_mut());
            Ok(Self {
                world: *library.get("ompi_mpi_comm_world")?,
                float: *library.get("ompi_mpi_float")?,
                all_reduce: *library.get("MPI_Allreduce")?,
                reduce_scatter: *library.get("MPI_Reduce_scatter_block")?,
                all_gather: *library.get("MPI_Allgather")?,
                all_to_all: *library.get("MPI_Alltoall")?,
                broadcast: *library.get("MPI_Bcast")?,
                reduce: *library.get("MPI_Reduce")?,
                library,
                ranks,
            })
        }
    }

    /// The reduction called `name`: `sum`, `prod`, `min` or `max`.
    pub fn op(&self, name: &str) -> Result<Op, libloading::Error> {
        // SAFETY: only the variable's address is taken.
        Ok(Op(*unsafe { self.library.get(format!("ompi_mpi_op_{name}").as_str()) }?))
    }

    /// Checks the slices, which must have the [`Collective::lengths`], and returns a closure that makes only the MPI
    /// call. A broadcast's root must have its data in `dst`.
    pub fn call<'a>(
        &'a self,
        collective: Collective,
        src: &'a [Cell<f32>],
        dst: &'a [Cell<f32>],
        Op(op): Op,
    ) -> impl Fn() + 'a {
        let count = src.len().max(dst.len());
        assert!([src.len(), dst.len()] == collective.lengths(count, self.ranks));
        let (&Self { world, float, .. }, [from, to]) = (self, [src, dst].map(|data| data.as_ptr() as Data));
        let [whole, block] =
            [count, count / self.ranks].map(|len| c_int::try_from(len).expect("an MPI count"));
        // SAFETY: the slices hold as much as each call accesses, and are cells.
        move || unsafe {
            match collective {
                Collective::AllReduce => (self.all_reduce)(from, to, whole, float, op, world),
                Collective::ReduceScatter => (self.reduce_scatter)(from, to, block, float, op, world),
                Collective::AllGather => (self.all_gather)(from, block, float, to, block, float, world),
                Collective::AllToAll => (self.all_to_all)(from, block, float, to, block, float, world),
                Collective::Broadcast => (self.broadcast)(to, whole, float, 0, world),
                Collective::Reduce => (self.reduce)(from, to, whole, float, op, 0, world),
            };
        }
    }

    /// Leaves the job. The library stays loaded, since its threads and exit handlers may still run.
    pub fn finish(self) -> Result<(), libloading::Error> {
        // SAFETY: the type is mpi.h's, and no call follows.
        unsafe { self.library.get::<unsafe extern "C" fn() -> c_int>("MPI_Finalize")?() };
        self.library.into_raw();
        Ok(())
    }
}
