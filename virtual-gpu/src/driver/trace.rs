//! Two calls that no real driver has. A program makes them to trace the launches in between, on all its GPUs.

use std::sync::Mutex;

use super::state;
use crate::machine::Trace;

/// The worker holds this lock during its rounds. The calls below take it only while no work is queued.
pub static TRACE: Mutex<Option<Trace>> = Mutex::new(None);

export! {
    virtualGpuStartTrace() {
        state().queues.set_tracing(true);
        require!(TRACE.lock().unwrap().replace(Trace::default()).is_none(), "a trace has started already");
    }
    // Writes the summary as JSON, with a zero after it.
    virtualGpuEndTrace(json: *mut u8, room: usize) {
        state().queues.set_tracing(false);
        let trace = TRACE.lock().unwrap().take();
        let trace = trace.unwrap_or_else(|| super::refuse(format_args!("no trace has started")));
        let text = serde_json::to_string(&trace.summary()).expect("a summary is only numbers") + "\0";
        require!(text.len() <= room, "{room} bytes are too few");
        json.copy_from(text.as_ptr(), text.len());
    }
}
