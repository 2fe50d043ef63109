//! What is declared outside a kernel's body: the target, variables and launch bounds.

use virtual_gpu::{Arch, Error, Launch, Machine, Module};

fn module(target: &str, text: &str) -> Module {
    Module::parse(&format!(".version 8.6 .target {target} .address_size 64 {text}")).unwrap()
}

fn run(
    machine: &mut Machine,
    module: &Module,
    name: &str,
    threads: u32,
    arguments: &[u64],
) -> Result<(), Error> {
    let launch =
        Launch { grid: [1; 3], block: [threads, 1, 1], shared_bytes: 0, arguments: arguments.into() };
    machine.run(module.kernel(name)?, launch).map(drop)
}

#[test]
fn a_target_with_a_suffix_does_not_run_on_later_cards() {
    for (target, cards) in [("sm_90", &[90, 100, 120][..]), ("sm_90a", &[90]), ("sm_100f", &[100])] {
        let module = module(target, ".entry empty() {}");
        let runs = |&card: &u32| {
            run(&mut Machine::new(Arch::of(card).unwrap(), 0), &module, "empty", 1, &[]).is_ok()
        };
        assert_eq!([89, 90, 100, 120].into_iter().filter(runs).collect::<Vec<_>>(), cards, "{target}");
    }
}

#[test]
fn a_modules_kernels_share_its_variables_from_launch_to_launch() {
    let text = "
        .global .b8 unused[3];
        .global .u32 total;
        .entry add() { red.global.add.u32 [total], 1; }
        .entry get(.param .u64 out) {
            .reg .b64 %out; .reg .b32 %r;
            ld.param.u64 %out, [out];
            ld.global.u32 %r, [total];
            st.global.u32 [%out], %r;
        }";
    let (mut machine, modules) =
        (Machine::new(Arch::SM_90, 0), [module("sm_90", text), module("sm_90", text)]);
    let out = machine.upload(&[0xff; 4]);
    for threads in [5, 2] {
        run(&mut machine, &modules[0], "add", threads, &[]).unwrap();
    }
    for (module, total) in modules.iter().zip([7_u32, 0]) {
        run(&mut machine, module, "get", 1, &[out]).unwrap();
        assert_eq!(machine.download(out, 4), total.to_le_bytes());
    }
}

#[test]
fn setmaxnreg_shares_out_the_registers_of_the_launch_bounds() {
    // Each of the three warpgroups starts with 168 registers.
    let trade = |kept: u32| {
        let text = format!(
            ".entry trade() .reqntid 384 {{
                 .reg .pred %p;
                 setp.lt.u32 %p, %tid.x, 256;
                 @%p setmaxnreg.inc.sync.aligned.u32 232;
                 @!%p setmaxnreg.dec.sync.aligned.u32 {kept};
             }}"
        );
        run(&mut Machine::new(Arch::SM_90, 0), &module("sm_90a", &text), "trade", 384, &[])
    };
    trade(40).unwrap();
    assert!(trade(48).unwrap_err().to_string().contains("registers that no other warp gives up"));
}
