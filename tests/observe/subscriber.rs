//! What an application's own `tracing` subscriber gets.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::sync::{Arc, Mutex};

use iris::Context;
use tracing::field::Field;
use tracing::{Event, Subscriber, span};
use tracing_subscriber::filter::LevelFilter;
use tracing_subscriber::layer::{self, Layer, SubscriberExt};
use tracing_subscriber::registry::LookupSpan;

use crate::job::job;
use crate::kernels;

type Fields = BTreeMap<&'static str, String>;

/// The fields of each span and event, with its target, and the span that an event is in.
#[derive(Clone, Default)]
struct Seen(Arc<Mutex<Vec<Fields>>>);

impl<S: Subscriber + for<'a> LookupSpan<'a>> Layer<S> for Seen {
    fn on_new_span(&self, span: &span::Attributes<'_>, _: &span::Id, _: layer::Context<'_, S>) {
        let mut fields = Fields::from([("span", span.metadata().name().into())]);
        span.record(&mut |field: &Field, value: &dyn Debug| {
            drop(fields.insert(field.name(), format!("{value:?}")))
        });
        self.0.lock().unwrap().push(fields);
    }

    fn on_event(&self, event: &Event<'_>, context: layer::Context<'_, S>) {
        let mut fields = Fields::from([("target", event.metadata().target().into())]);
        fields.extend(context.event_span(event).map(|span| ("in", span.name().into())));
        event.record(&mut |field: &Field, value: &dyn Debug| {
            drop(fields.insert(field.name(), format!("{value:?}")))
        });
        self.0.lock().unwrap().push(fields);
    }
}

impl Seen {
    fn subscriber(&self) -> impl Subscriber + use<> {
        tracing_subscriber::registry().with(self.clone()).with(LevelFilter::DEBUG)
    }

    fn count(&self, wanted: &[(&str, &str)]) -> usize {
        let matches = |fields: &&Fields| {
            wanted.iter().all(|(name, part)| fields.get(name).is_some_and(|value| value.contains(part)))
        };
        self.0.lock().unwrap().iter().filter(matches).count()
    }

    #[track_caller]
    fn assert_saw_work_once(&self) {
        let launch =
            [("kernel", "send"), ("grid", "2x1x1"), ("rank", "0"), ("arguments", "src=Buffer<f32>[100]")];
        let counts = [
            self.count(&[&launch[..], &[("span", "launch")]].concat()),
            self.count(&[&launch[..], &[("target", "iris::launch"), ("in", "launch")]].concat()),
            self.count(&[("target", "iris::app"), ("message", "hello"), ("rank", "0"), ("world_size", "1")]),
        ];
        assert_eq!(counts, [1; 3], "{:#?}", self.0.lock().unwrap());
        assert_ne!(self.count(&[("span", "barrier"), ("rank", "0")]), 0);
    }
}

fn work(ctx: &Context) -> iris::Result<()> {
    ctx.debug("hello");
    kernels::send_to_next::<f32>(ctx, 100)
}

#[test]
fn a_global_subscriber_installed_before_init() {
    let job = job(|| {
        let seen = Seen::default();
        tracing::subscriber::set_global_default(seen.subscriber()).unwrap();
        work(&iris::init()?)?;
        seen.assert_saw_work_once();
        Ok(())
    });
    assert_eq!(job.run(&[("IRIS_LOG_LEVEL", "off")]).stderr, "");
    assert!(job.run(&[("IRIS_LOG_LEVEL", "debug")]).texts("").contains(&"hello"));
}

#[test]
fn a_global_subscriber_installed_after_the_hooks_have_run() {
    let job = job(|| {
        let (seen, ctx) = (Seen::default(), iris::init()?);
        work(&ctx)?;
        tracing::subscriber::set_global_default(seen.subscriber()).expect("Iris installs none");
        work(&ctx)?;
        seen.assert_saw_work_once();
        Ok(())
    });
    job.run(&[("IRIS_LOG_LEVEL", "off")]);
    job.run(&[("IRIS_LOG_LEVEL", "debug")]);
}

#[test]
fn a_scoped_subscriber_leaves_the_own_output_as_it_was() {
    let job = job(|| {
        let (seen, ctx) = (Seen::default(), iris::init()?);
        work(&ctx)?;
        tracing::subscriber::with_default(seen.subscriber(), || work(&ctx))?;
        tracing::callsite::rebuild_interest_cache();
        work(&ctx)?;
        seen.assert_saw_work_once();
        Ok(())
    });
    assert_eq!(job.run(&[]).texts(""), [""; 0]);
    assert_eq!(job.run(&[("IRIS_LOG_LEVEL", "debug")]).texts(""), ["hello"; 3]);
}
