//! A profiler that prints what it is told. It is built on its own, and reads each structure at the byte offsets that
//! NVIDIA's headers give it, so it shares no declaration with Iris.

use std::ffi::{CStr, c_char};
use std::sync::Mutex;

const DOMAIN: usize = 0xd0;

/// The name, type and flags of each entry of each schema.
static SCHEMAS: Mutex<Vec<Vec<(String, u64, u64)>>> = Mutex::new(Vec::new());

unsafe fn at<T: Copy>(base: *const u8, offset: usize) -> T {
    base.add(offset).cast::<T>().read()
}

unsafe fn text(string: *const c_char) -> String {
    CStr::from_ptr(string).to_str().unwrap().into()
}

#[no_mangle]
unsafe extern "C" fn roctxRangePushA(name: *const c_char) -> i32 {
    println!("roctx push {}", text(name));
    0
}

#[no_mangle]
extern "C" fn roctxRangePop() -> i32 {
    println!("roctx pop");
    0
}

#[no_mangle]
unsafe extern "C" fn InitializeInjectionNvtx2(export_table: extern "C" fn(u32) -> *const u8) -> i32 {
    assert_eq!(at::<u32>(export_table(3), 8), 3);
    let get_table: extern "C" fn(u32, &mut *const *mut usize, &mut u32) -> i32 = at(export_table(1), 8);
    let (mut table, mut size) = (std::ptr::null(), 0);
    for (module, expected) in [(1, 16), (2, 9), (3, 15), (4, 7), (6, 7), (5, 16)] {
        assert_eq!((get_table(module, &mut table, &mut size), size), (1, expected));
        (1..size as usize).for_each(|id| **table.add(id) = 0);
    }
    **table.add(4) = push as *const () as usize;
    **table.add(5) = pop as *const () as usize;
    **table.add(10) = register_string as *const () as usize;
    **table.add(12) = create_domain as *const () as usize;
    1
}

#[no_mangle]
unsafe extern "C" fn InitializeInjectionNvtxExtension(module: *const u8) -> i32 {
    assert_eq!(at::<[u16; 4]>(module, 0), [3, 40, 2, 0x104]);
    assert_eq!(at::<[u16; 2]>(at(module, 32), 0), [28, 4]);
    *at::<*mut usize>(at(module, 16), 16) = register_schema as *const () as usize;
    1
}

unsafe extern "C" fn create_domain(name: *const c_char) -> usize {
    println!("nvtx domain {}", text(name));
    DOMAIN
}

unsafe extern "C" fn register_string(_: usize, string: *const c_char) -> *const String {
    println!("nvtx register {}", text(string));
    Box::leak(Box::new(text(string)))
}

unsafe extern "C" fn register_schema(_: usize, schema: *const u8) -> usize {
    assert_eq!([at::<u64>(schema, 0), at(schema, 16)], [0b11_0100, 2]);
    let entries = (0..at::<usize>(schema, 40)).map(|index| at::<*const u8>(schema, 32).add(64 * index));
    let mut schemas = SCHEMAS.lock().unwrap();
    schemas.push(entries.map(|entry| (text(at(entry, 16)), at(entry, 8), at(entry, 0))).collect());
    schemas.len()
}

unsafe extern "C" fn push(domain: usize, event: *const u8) -> i32 {
    assert_eq!((domain, at(event, 0), at(event, 16)), (DOMAIN, [3_u16, 48], [0xDFBD_0009_u32, 1]));
    let mut line = match at::<i32>(event, 32) {
        1 => text(at(event, 40)),
        3 => at::<&String>(event, 40).clone(),
        other => panic!("message type {other}"),
    };
    let data: *const u8 = at(event, 24);
    let (payload, mut offset) = (at::<*const u8>(data, 16), 0);
    for (name, kind, flags) in &SCHEMAS.lock().unwrap()[at::<usize>(data, 0) - 1] {
        let (value, size) = match (kind, flags) {
            (15, 0) => (at::<i32>(payload, offset).to_string(), 4),
            (76, 32) => (text(payload.add(offset).cast()), text(payload.add(offset).cast()).len() + 1),
            other => panic!("entry {other:?}"),
        };
        line += &format!(" {name}={value}");
        offset += size;
    }
    assert_eq!(offset, at(data, 8));
    println!("nvtx push {line}");
    0
}

extern "C" fn pop(domain: usize) -> i32 {
    assert_eq!(domain, DOMAIN);
    println!("nvtx pop");
    0
}
