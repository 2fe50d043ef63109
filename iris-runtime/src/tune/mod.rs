//! The autotuner: it times the instantiations of a kernel that its author lists, and remembers the fastest.

mod record;
mod timing;

use std::fmt;

use iris_device::{DeviceError, DeviceKind};
use iris_macros::entry;
use iris_observe::log;
use iris_world::Operation;

use crate::context::Context;
use crate::error::{Error, Result};
use crate::instances::Kernel;
use crate::undo::refusal;
use record::Record;

/// One way to do a piece of work, for [`Context::autotune`]: most often a kernel with certain tile sizes.
pub struct Candidate<'a> {
    kernel: &'static Kernel,
    launch: Box<dyn Fn() -> Result<()> + 'a>,
}

impl<'a> Candidate<'a> {
    /// `launch` queues `kernel`, with its grid and arguments.
    pub fn new(kernel: &'static Kernel, launch: impl Fn() -> Result<()> + 'a) -> Self {
        Self { kernel, launch: Box::new(launch) }
    }

    /// Queues the work.
    pub fn launch(&self) -> Result<()> {
        (self.launch)()
    }
}

/// The kernel and its generic and comptime arguments: `gemm<T = f32, M = 64>`.
impl fmt::Display for Candidate<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let ir = self.kernel.ir();
        let arguments: Vec<_> =
            ir.specialization.iter().map(|(name, value)| format!("{name} = {value}")).collect();
        match &arguments[..] {
            [] => f.write_str(&ir.name),
            _ => write!(f, "{}<{}>", ir.name, arguments.join(", ")),
        }
    }
}

impl fmt::Debug for Candidate<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl Context {
    /// The fastest of `candidates`, which is the same one on every rank. Collective.
    ///
    /// `key` has whatever else decides which is fastest, such as the matrices' sizes. The first call with these
    /// candidates and this key launches each of them several times, with a barrier before every launch, and judges
    /// by the slowest rank. A candidate that is too large for the device is left out.
    ///
    /// Every launch starts from the values that the buffers have now, and they have them again afterwards, on all ranks.
    /// That holds for all that a candidate hands to Iris, on this thread or on one that it starts, of which the host keeps a
    /// copy meanwhile. A buffer that one launch allocates and a later one uses is an error.
    ///
    /// The choice is kept in the context, so a later call waits for nobody, and in the kernel cache, so a later run
    /// times nothing. On `reference` and `simt`, where times mean nothing, it is the first candidate that compiles.
    ///
    /// ```
    /// # extern crate iris_runtime as iris;
    /// use iris::Candidate;
    /// use iris::prelude::*;
    ///
    /// #[iris_kernel]
    /// fn square<const BLOCK: usize>(x: View<f32>, y: View<f32>) {
    ///     let tile = load(x.tile::<BLOCK>(program_id() * BLOCK));
    ///     store(y.tile(program_id() * BLOCK), tile * tile);
    /// }
    ///
    /// fn tiled<'a, const BLOCK: usize>(
    ///     ctx: &'a Context,
    ///     [x, y]: [&'a Buffer<f32>; 2],
    /// ) -> iris::Result<Candidate<'a>> {
    ///     let launch = move || square::launch::<BLOCK>(ctx, x.len().div_ceil(BLOCK), x, y);
    ///     Ok(Candidate::new(square::kernel::<BLOCK>()?, launch))
    /// }
    ///
    /// let ctx = iris::init()?;
    /// let (x, y) = (ctx.arange::<f32>(10_000)?, ctx.zeros::<f32>(10_000)?);
    /// let candidates = [tiled::<256>(&ctx, [&x, &y])?, tiled::<4096>(&ctx, [&x, &y])?];
    /// ctx.autotune(&[x.len()], &candidates)?.launch()?;
    /// assert_eq!(y.to_vec()?[9], 81.0);
    /// # Ok::<(), iris::Error>(())
    /// ```
    #[entry(module = Collective)]
    pub fn autotune<'c, 'a>(
        &self,
        key: &[usize],
        candidates: &'c [Candidate<'a>],
    ) -> Result<&'c Candidate<'a>> {
        let question = [candidates.iter().map(|candidate| candidate.kernel.0.id()).collect(), key.into()];
        if let Some(&chosen) = self.choices().lock().get(&question) {
            return Ok(&candidates[chosen]);
        }
        let chosen = choose(self, key, candidates)?;
        self.choices().lock().insert(question, chosen);
        Ok(&candidates[chosen])
    }
}

fn choose(ctx: &Context, key: &[usize], candidates: &[Candidate<'_>]) -> Result<usize> {
    check_agreement(ctx, key, candidates)?;
    let (leader, is_leader) = (ctx.rank_at(0)?, ctx.rank().index() == 0);
    let is_timed = ctx.device() != DeviceKind::Reference && !ctx.device().is_simt();
    // Only rank 0 reads and writes the record, because the ranks' caches may differ.
    let record = Record::new(ctx, key, candidates)
        .filter(|_| is_timed && is_leader && !ctx.default_stream().device.is_recording());
    if let Some(chosen) = ctx.broadcast(record.as_ref().and_then(Record::load), leader)? {
        log::debug!(ctx, Compile, "recalled {} as the fastest for {key:?}", candidates[chosen]);
        return Ok(chosen);
    }
    let runnable = prepare(ctx, candidates, if is_timed { candidates.len() } else { 1 })?;
    if let [only] = runnable[..] {
        return Ok(only);
    }
    // The peers are about to wait for this rank, so a failure is theirs too.
    let times = timing::run(ctx, candidates, &runnable).map_err(|error| ctx.world().fail(error))?;
    for &(time, index) in &times {
        log::debug!(ctx, Compile, "{} takes {time:.1?} for {key:?}", candidates[index]);
    }
    let (time, chosen) = times.into_iter().min().unwrap_or_default();
    if is_leader {
        log::info!(
            ctx,
            Compile,
            "chose {} of {} for {key:?}: {time:.1?}",
            candidates[chosen],
            runnable.len()
        );
    }
    // A full disk or a read-only folder costs only the next run's time.
    let _ = record.map(|record| record.store(chosen));
    Ok(chosen)
}

fn check_agreement(ctx: &Context, key: &[usize], candidates: &[Candidate<'_>]) -> Result<()> {
    let own = format!("key {key:?} and candidates {candidates:?}");
    let all = ctx.world().begin_collective()?.all_gather(Operation::new("autotune"), own.as_bytes())?;
    if let Some(rank) = all.iter().position(|other| *other != all[0]) {
        let [first, other] = [0, rank].map(|rank| String::from_utf8_lossy(&all[rank]));
        return Err(refusal(format!("rank 0 has {first}, but rank {rank} has {other}")));
    }
    if candidates.is_empty() {
        return Err(refusal("there is no candidate".into()));
    }
    Ok(())
}

/// The first candidates, up to `max`, that every rank can load. All are loaded before any is launched, since on a
/// GPU a load can block behind a kernel that waits.
fn prepare(ctx: &Context, candidates: &[Candidate<'_>], max: usize) -> Result<Vec<usize>> {
    let (mut runnable, mut refusals) = (Vec::new(), Vec::new());
    for (index, candidate) in candidates.iter().enumerate() {
        let refusal = match ctx.default_stream().prepare(candidate.kernel) {
            Ok(()) => None,
            Err(Error::Device(
                error @ (DeviceError::Compile(iris_compiler::Error::Unsupported { .. })
                | DeviceError::NotBundled { .. }),
            )) => Some(error.to_string()),
            Err(error) => return Err(ctx.world().fail(error).into()),
        };
        match ctx.all_gather(refusal)?.into_iter().flatten().next() {
            Some(refusal) => {
                log::debug!(ctx, Compile, "left out {candidate}: {refusal}");
                refusals.push(refusal);
            }
            None => runnable.push(index),
        }
        if runnable.len() == max {
            break;
        }
    }
    if runnable.is_empty() {
        return Err(refusal(format!("no candidate suits this device: {}", refusals.join("; "))));
    }
    Ok(runnable)
}
