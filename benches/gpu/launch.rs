//! A warm launch of one program, beside a bare `cuLaunchKernel`.

use iris::prelude::*;

use crate::driver::Card;
use crate::report::{Aim, Contest, Report, Rival};
use crate::timing::{Clock, Contender};
use crate::{Bench, Result};

const BARE_PTX: &str = "
.version 8.0
.target sm_80
.address_size 64
.visible .entry mark(.param .u64 flag) .maxntid 32, 1, 1
{
    .reg .u64 %address;
    ld.param.u64 %address, [flag];
    st.u32 [%address], 1;
    ret;
}
";

#[iris_kernel]
fn mark(flag: View<u32>) {
    flag[0] = 1;
}

pub fn run(bench: &Bench, report: &mut Report) -> Result<()> {
    let flag = bench.ctx.zeros::<u32>(1)?;
    let contender = match &bench.card {
        Ok(card) => Ok(bare_launch(card, &flag)?),
        Err(reason) => Err(reason.clone()),
    };
    let contest = Contest {
        title: "a launch".into(),
        clock: Clock::Host,
        work: ("thousands a second", 1e-3),
        iris: Contender::new("Iris", || Ok(mark::launch(bench.ctx, 1, &flag)?)),
        others: Vec::new(),
        rivals: vec![Rival { name: "cuLaunchKernel", contender, aim: Some(Aim::TimeWithin(1.2)) }],
        poison: &|| Ok(flag.fill(0)?),
        check: &|| if flag.to_vec()? == [1] { Ok(()) } else { Err("the kernel did not run".into()) },
    };
    report.run(&bench.timer, &contest)
}

fn bare_launch<'a>(card: &'a Card, flag: &'a Buffer<u32>) -> Result<Contender<'a>> {
    let function = card.load(BARE_PTX.as_bytes(), c"mark", 32, 0)?.expect("it uses no shared memory");
    Ok(Contender::new("cuLaunchKernel", move || {
        let mut address = flag.as_ptr();
        // SAFETY: the kernel takes one address and writes one `u32` there, and the heap outlives the stream's work.
        unsafe { card.launch(function, [1, 1], &mut [(&raw mut address).cast()]) }
    }))
}
