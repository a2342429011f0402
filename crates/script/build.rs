//! Compiles the C files in `c`, which take the place of object files of the Lua library.

fn main() {
    println!("cargo::rerun-if-changed=c");
    cc::Build::new()
        .files(["c/strings.c", "c/helpers.c"])
        // Every string passes through this code, in the tests too.
        .opt_level(2)
        // The structures of `lua51.h` are views of memory that Lua writes under other types.
        .flag_if_supported("-fno-strict-aliasing")
        // A linker takes an object from an archive only for a symbol that is still undefined. Ours
        // are linked whole and come first, so Lua's objects with the same symbols are left out.
        .link_lib_modifier("+whole-archive")
        .compile("rutile_lua");
}
