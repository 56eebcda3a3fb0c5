//! Gives the C library its soname. Until version 1, each minor version has an ABI of its own.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    if cfg!(feature = "capi") {
        let abi = match env!("CARGO_PKG_VERSION_MAJOR") {
            "0" => concat!("0.", env!("CARGO_PKG_VERSION_MINOR")),
            major => major,
        };
        // Unlike `rustc-cdylib-link-arg`, this never reaches a library that depends on this one.
        println!("cargo::rustc-link-arg=-Wl,-soname,libnearwire.so.{abi}");
    }
}
