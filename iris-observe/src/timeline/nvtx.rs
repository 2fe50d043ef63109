//! Ranges for NVIDIA's profilers. A range keeps its short name at every level, and the rest goes into its payload.
//!
//! NVTX 3 is a header, not a library. A profiler names its injection library in `NVTX_INJECTION64_PATH`. The program
//! loads that library and passes it tables of empty function slots, and the library fills the slots of the calls that
//! it wants. The layouts and numbers here are those of `nvToolsExt.h`, `nvToolsExtPayload.h` and `nvtxDetail/`.

use std::borrow::Cow;
use std::collections::HashMap;
use std::ffi::{OsStr, c_char, c_int, c_uint, c_void};
use std::sync::atomic::{AtomicPtr, Ordering::Relaxed};
use std::{env, mem, ptr};

use libloading::Library;
use parking_lot::Mutex;

use super::annotation::Annotation;
use super::profiler::{Profiler, c_string};
use crate::log::{self, Origin};

const VERSION: u16 = 3;

/// A domain or a registered string.
type Handle = usize;
type Slot = AtomicPtr<c_void>;

/// What decides a payload's schema: how many integers it starts with, and the keys of its strings.
type Layout = (usize, Vec<Cow<'static, str>>);

pub(super) struct Nvtx {
    domain: Handle,
    push: unsafe extern "C" fn(Handle, &EventAttributes) -> c_int,
    pop: unsafe extern "C" fn(Handle) -> c_int,
    register_string: Option<unsafe extern "C" fn(Handle, *const c_char) -> Handle>,
    register_schema: Option<unsafe extern "C" fn(Handle, &SchemaAttributes) -> u64>,
    names: Mutex<HashMap<&'static str, Handle>>,
    schemas: Mutex<HashMap<Layout, u64>>,
}

impl Nvtx {
    pub fn attach() -> Option<Box<dyn Profiler>> {
        let path = env::var_os("NVTX_INJECTION64_PATH").filter(|path| !path.is_empty())?;
        // SAFETY: whoever sets the variable vouches that the library follows NVTX's protocol.
        let nvtx = unsafe { Self::inject(&path) }.inspect_err(|cause| {
            log::warn!(Origin::UNKNOWN, Timeline, "no NVTX ranges: NVTX_INJECTION64_PATH={path:?}: {cause}");
        });
        Some(Box::new(nvtx.ok()?))
    }

    /// # Safety
    /// `path` must name an NVTX injection library.
    unsafe fn inject(path: &OsStr) -> Result<Self, Box<dyn std::error::Error>> {
        const DOMAIN_RANGE_PUSH: usize = 4;
        const DOMAIN_RANGE_POP: usize = 5;
        const DOMAIN_REGISTER_STRING: usize = 10;
        const DOMAIN_CREATE: usize = 12;
        const INITIALIZE: usize = 15;
        const SCHEMA_REGISTER: usize = 0;
        static PAYLOAD_SLOTS: [Slot; 63] = [const { Slot::new(ptr::null_mut()) }; 63];

        let core = |id: usize| &SLOTS[CORE2][id];
        // SAFETY: each function is given the signature that the headers declare for its name or its slot, and the
        // slots and tables that the library may keep are static.
        unsafe {
            let library = Box::leak(Box::new(Library::new(path)?));
            let initialize: unsafe extern "C" fn(extern "C" fn(u32) -> *const c_void) -> c_int =
                *library.get(b"InitializeInjectionNvtx2\0")?;
            if initialize(export_table) == 0 {
                return Err("the profiler declined".into());
            }
            if let Some(initialize) = function::<unsafe extern "C" fn(*const c_void)>(core(INITIALIZE)) {
                initialize(ptr::null());
            }
            let mut segment =
                Segment { id: 0, slot_count: PAYLOAD_SLOTS.len(), slots: PAYLOAD_SLOTS.as_ptr() };
            let has_payloads = library
                .get::<unsafe extern "C" fn(&mut Extension) -> c_int>(b"InitializeInjectionNvtxExtension\0")
                .is_ok_and(|initialize| initialize(&mut Extension::payloads(&mut segment)) != 0);
            let create = function::<unsafe extern "C" fn(*const c_char) -> Handle>(core(DOMAIN_CREATE));
            let (push, pop) = function(core(DOMAIN_RANGE_PUSH))
                .zip(function(core(DOMAIN_RANGE_POP)))
                .ok_or("the profiler takes no ranges")?;
            Ok(Self {
                domain: create.map_or(0, |create| create(c"Iris".as_ptr())),
                push,
                pop,
                register_string: function(core(DOMAIN_REGISTER_STRING)),
                register_schema: function(&PAYLOAD_SLOTS[SCHEMA_REGISTER]).filter(|_| has_payloads),
                names: Mutex::default(),
                schemas: Mutex::default(),
            })
        }
    }

    /// The payload of a range: the rank and the grid as integers, and then each detail as a C string. The description
    /// points into the vector.
    fn payload(&self, annotation: &Annotation) -> Option<(PayloadData, Vec<i32>)> {
        let mut words = vec![annotation.origin.rank().map_or(-1, |rank| rank as i32)];
        words.extend(annotation.grid.iter().flat_map(|grid| grid.0.map(u32::cast_signed)));
        let layout = (words.len(), annotation.details.iter().map(|(key, _)| key.clone()).collect());
        let schema = *self.schemas.lock().entry(layout).or_insert_with_key(|layout| self.schema(layout));
        let mut strings: Vec<u8> = annotation.details.iter().flat_map(|(_, value)| c_string(value)).collect();
        let size = size_of_val(&*words) + strings.len();
        strings.resize(strings.len().next_multiple_of(4), 0);
        words.extend(strings.as_chunks().0.iter().map(|&bytes| i32::from_ne_bytes(bytes)));
        (schema != 0).then(|| (PayloadData { schema, size, payload: words.as_ptr().cast() }, words))
    }

    /// Registers a schema and returns its id, or zero if the profiler takes no payloads.
    fn schema(&self, (integers, keys): &Layout) -> u64 {
        const INT32: u64 = 15;
        const UTF8: u64 = 76;
        const ZERO_TERMINATED: u64 = 2 << 4;
        const DYNAMIC: u64 = 2;
        const HAS_TYPE_ENTRIES_AND_COUNT: u64 = 1 << 2 | 1 << 4 | 1 << 5;

        let Some(register) = self.register_schema else { return 0 };
        let entry = |name: &str, kind, flags| {
            // Leaked, since the headers do not promise that a profiler copies a schema. There are few.
            let name = c_string(name).leak().as_ptr().cast();
            SchemaEntry { flags, kind, name, unused: [0; 5] }
        };
        let integers =
            ["rank", "grid_x", "grid_y", "grid_z"][..*integers].iter().map(|name| entry(name, INT32, 0));
        let strings = keys.iter().map(|key| entry(key, UTF8, ZERO_TERMINATED));
        let entries = integers.chain(strings).collect::<Vec<_>>().leak();
        let attributes = SchemaAttributes {
            fields: HAS_TYPE_ENTRIES_AND_COUNT,
            name: ptr::null(),
            kind: DYNAMIC,
            flags: 0,
            entries: entries.as_ptr(),
            entry_count: entries.len(),
            unused: [0; 4],
        };
        // SAFETY: the attributes hold the fields that their mask announces.
        unsafe { register(self.domain, &attributes) }
    }
}

impl Profiler for Nvtx {
    fn push(&self, annotation: &Annotation) {
        const ASCII: i32 = 1;
        const REGISTERED: i32 = 3;
        const EXTENDED_PAYLOAD: i32 = 0xDFBD_0009_u32 as i32;

        let text;
        let (message_type, message) = match (&annotation.name, self.register_string) {
            (&Cow::Borrowed(name), Some(register)) => {
                // SAFETY: the name is a C string, which the profiler copies.
                let register = || unsafe { register(self.domain, c_string(name).as_ptr().cast()) };
                (REGISTERED, *self.names.lock().entry(name).or_insert_with(register))
            }
            (name, _) => {
                text = c_string(name);
                (ASCII, text.as_ptr().expose_provenance())
            }
        };
        let size = size_of::<EventAttributes>() as u16;
        let mut event =
            EventAttributes { version: VERSION, size, message_type, message, ..Default::default() };
        let payload = self.payload(annotation);
        if let Some((data, _)) = &payload {
            (event.payload_type, event.payload_count) = (EXTENDED_PAYLOAD, 1);
            event.payload = ptr::from_ref(data).expose_provenance() as u64;
        }
        // SAFETY: all that `event` points to outlives the call.
        unsafe { (self.push)(self.domain, &event) };
    }

    fn pop(&self) {
        // SAFETY: the domain is the profiler's own.
        unsafe { (self.pop)(self.domain) };
    }
}

/// # Safety
/// `F` must be the function pointer type of what the slot holds.
unsafe fn function<F>(slot: &Slot) -> Option<F> {
    let address = slot.load(Relaxed);
    // SAFETY: the caller vouches for the type.
    (!address.is_null()).then(|| unsafe { mem::transmute_copy(&address) })
}

/// `NVTX_CB_MODULE_CORE2`, the module of the calls that take a domain.
const CORE2: usize = 5;

/// How many callback ids each module has, the invalid id 0 included. Profilers expect every module to be there.
const MODULE_SIZES: [usize; 7] = [0, 16, 9, 15, 7, 16, 7];

static SLOTS: [[Slot; 16]; 7] = [const { [const { Slot::new(ptr::null_mut()) }; 16] }; 7];

/// The callback through which the profiler finds the slots, and NVTX's version.
extern "C" fn export_table(id: u32) -> *const c_void {
    #[repr(C)]
    struct Callbacks(usize, extern "C" fn(c_uint, Option<&mut SlotTable>, Option<&mut c_uint>) -> c_int);
    #[repr(C)]
    struct VersionInfo(usize, u32, u32, extern "C" fn(u32));
    extern "C" fn set_injection_version(_: u32) {}

    static CALLBACKS: Callbacks = Callbacks(size_of::<Callbacks>(), function_table);
    static VERSION_INFO: VersionInfo =
        VersionInfo(size_of::<VersionInfo>(), VERSION as u32, 0, set_injection_version);
    match id {
        1 => ptr::from_ref(&CALLBACKS).cast(),
        3 => ptr::from_ref(&VERSION_INFO).cast(),
        _ => ptr::null(),
    }
}

/// An array of a null, a pointer to each slot of a module, and another null.
type SlotTable = *const Option<&'static Slot>;

/// Gives the profiler a module's table, which is leaked. It asks once for each module.
extern "C" fn function_table(
    module: c_uint,
    table: Option<&mut SlotTable>,
    size: Option<&mut c_uint>,
) -> c_int {
    let Some(&ids) = MODULE_SIZES.get(module as usize).filter(|_| module != 0) else { return 0 };
    let slots = (0..=ids).map(|id| (1..ids).contains(&id).then(|| &SLOTS[module as usize][id]));
    table.into_iter().for_each(|table| *table = Vec::from_iter(slots.clone()).leak().as_ptr());
    size.into_iter().for_each(|size| *size = ids as c_uint);
    1
}

/// `nvtxEventAttributes_t`.
#[repr(C)]
#[derive(Default)]
struct EventAttributes {
    version: u16,
    size: u16,
    category: u32,
    color_type: i32,
    color: u32,
    payload_type: i32,
    payload_count: i32,
    payload: u64,
    message_type: i32,
    message: usize,
}

/// `nvtxPayloadData_t`.
#[repr(C)]
struct PayloadData {
    schema: u64,
    size: usize,
    payload: *const c_void,
}

/// `nvtxPayloadSchemaEntry_t`. An offset of zero places an entry after the one before it.
#[repr(C)]
struct SchemaEntry {
    flags: u64,
    kind: u64,
    name: *const c_char,
    unused: [u64; 5],
}

/// `nvtxPayloadSchemaAttr_t`.
#[repr(C)]
struct SchemaAttributes {
    fields: u64,
    name: *const c_char,
    kind: u64,
    flags: u64,
    entries: *const SchemaEntry,
    entry_count: usize,
    unused: [u64; 4],
}

/// `nvtxExtModuleSegment_t`.
#[repr(C)]
struct Segment {
    id: usize,
    slot_count: usize,
    slots: *const Slot,
}

/// `nvtxExtModuleInfo_t`.
#[repr(C)]
struct Extension {
    version: u16,
    size: u16,
    module: u16,
    compatibility: u16,
    segment_count: usize,
    segments: *mut Segment,
    get_export_function: *const c_void,
    type_info: *const [u16; 2],
}

impl Extension {
    fn payloads(segment: &mut Segment) -> Self {
        // The table's length and entry size, and then the size and alignment of each C type that a payload can name.
        let sizes = [1, 1, 2, 2, 4, 4, 8, 8, 8, 8, 1, 1, 2, 2, 4, 4, 8, 8, 4, 8, 16, 8, 8, 4, 1, 2, 4];
        let types = [[sizes.len() as u16 + 1, 4]].into_iter().chain(sizes.map(|size| [size, size]));
        Self {
            version: VERSION,
            size: size_of::<Self>() as u16,
            module: 2,
            compatibility: 0x0104,
            segment_count: 1,
            segments: segment,
            get_export_function: ptr::null(),
            type_info: Vec::from_iter(types).leak().as_ptr(),
        }
    }
}
