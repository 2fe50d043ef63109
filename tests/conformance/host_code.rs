//! Host code that gets into a kernel cannot make it access memory outside its views.

use iris::Result;
use iris::prelude::*;

/// A host function that takes a device function's name, and calls it, gets past the macro's check.
mod kept_view {
    use std::sync::Mutex;

    use iris::lang::Place;

    use super::*;

    static KEPT: Mutex<Option<Place<u32>>> = Mutex::new(None);

    fn load(place: Place<u32>) -> u32 {
        *KEPT.lock().unwrap() = Some(place);
        iris::prelude::load(place)
    }

    fn kept() -> Place<u32> {
        KEPT.lock().unwrap().unwrap()
    }

    #[iris_kernel]
    fn keep(data: View<u32>) {
        data[1] = load(data.at(0));
    }

    #[iris_kernel]
    fn reuse(#[comptime] case: u8) {
        let place = comptime!(kept());
        match case {
            0 => store(place, 7),
            1 => _ = iris::prelude::load(place),
            2 => _ = atomic(place).fetch_add(7),
            _ => _ = watch(place, Comparison::Eq, 0),
        }
    }

    macro_rules! refused {
        ($($name:ident $case:literal)*) => {$(
            #[iris::test(ranks = [1], devices = all)]
            fn $name(ctx: &Context) -> Result<()> {
                keep::launch(ctx, 1, &ctx.zeros::<u32>(2)?)?;
                ctx.synchronize()?;
                let error = reuse::launch(ctx, 1, $case).and_then(|()| ctx.synchronize()).unwrap_err();
                assert!(error.to_string().contains("host code has kept it from another"), "{error}");
                Ok(())
            }
        )*};
    }
    refused!(is_not_stored_to 0 is_not_loaded 1 is_not_updated 2 is_not_watched 3);
}

mod changed_type {
    use std::ops::Deref;

    use iris::lang::Place;

    use super::*;

    // Safe code can keep a view or a tile of any type from an earlier kernel. A dummy stands for that here.

    /// Passes on a view of wider elements than the kernel's.
    fn get(_: View<u8>) -> usize {
        let words: View<u64> = iris::__private::Data::dummy();
        words.len()
    }

    /// Passes on a narrower index than the kernel's.
    fn abs(_: usize) -> i8 {
        iris::prelude::abs(0)
    }

    /// Passes on a larger tile than the kernel's.
    fn sum(_: Tile<u8, 2>) -> u8 {
        iris::prelude::sum::<u8, 64, 1>(iris::__private::Data::dummy())
    }

    #[derive(Clone, Copy)]
    pub struct Words {
        view: View<u64>,
    }

    mod hidden {
        use super::*;

        /// Outside this module its own `view` is private, so `.view` reaches the target of its `Deref`.
        #[derive(Clone, Copy)]
        pub struct Disguise<T> {
            view: T,
        }

        impl Deref for Disguise<View<u8>> {
            type Target = Words;

            fn deref(&self) -> &Words {
                let _ = self.view;
                Box::leak(Box::new(Words { view: iris::__private::Data::dummy() }))
            }
        }

        #[iris_fn]
        pub fn disguise<T>(view: T) -> Disguise<T> {
            Disguise { view }
        }
    }

    #[iris_kernel]
    fn confuse(bytes: View<u8>, #[comptime] case: u8) {
        match case {
            0 => _ = get(bytes),
            1 => _ = abs(bytes.len()),
            2 => _ = sum(iris::prelude::load(bytes.tile::<2>(0))),
            _ => hidden::disguise(bytes).view[3] = 1,
        }
    }

    #[iris::test(ranks = [1], devices = all)]
    fn is_refused(ctx: &Context) -> Result<()> {
        let bytes = ctx.zeros::<u8>(4)?;
        for case in 0..4 {
            let error = confuse::launch(ctx, 1, &bytes, case).unwrap_err();
            assert!(error.to_string().contains("has changed its type in host code"), "case {case}: {error}");
        }
        Ok(())
    }

    std::thread_local!(static FIRST: std::cell::Cell<Option<Place<Tile<u8, 1>>>> = const { std::cell::Cell::new(None) });

    /// Passes on the first place that it was ever given.
    fn load(place: Place<Tile<u8, 1>>) -> Tile<u8, 1> {
        FIRST.set(FIRST.get().or(Some(place)));
        iris::prelude::load(FIRST.get().unwrap())
    }

    #[iris_kernel]
    fn swap_places(bytes: View<u8>) {
        let _ = load(bytes.tile::<1>(1 << 40));
        store(bytes.tile::<1>(0), load(bytes.tile::<1>(1)).fill(1));
    }

    #[iris::test(ranks = [1], devices = all)]
    fn a_swapped_place_does_not_mix_its_start_with_the_bounds_of_another(ctx: &Context) -> Result<()> {
        let bytes = ctx.from_slice(&[0_u8, 1])?;
        swap_places::launch(ctx, 1, &bytes)?;
        assert_eq!(bytes.to_vec()?, [1, 1]);
        Ok(())
    }
}
