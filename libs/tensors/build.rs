fn main() {
    let library = std::env::var("DEP_TCH_LIBTORCH_LIB").expect("torch-sys names libtorch's folder");
    println!("cargo::rerun-if-changed=src/shim.cpp");
    cc::Build::new()
        .cpp(true)
        .std("c++17")
        .opt_level(2)
        .flags(["-isystem", &format!("{library}/../include"), "-fopenmp"])
        .file("src/shim.cpp")
        .compile("luthier_shim");
    // libtorch's own OpenMP, so that the kernels share its threads.
    println!("cargo::rustc-link-lib=dylib:+verbatim=libgomp.so.1");
    // Lets tests and the engine start where they were built. `luthier` finds libtorch again when it runs.
    let library = std::fs::canonicalize(library).expect("libtorch is installed; scripts/build does that");
    println!("cargo::rustc-link-arg=-Wl,-rpath,{}", library.display());
    println!("cargo::metadata=libtorch={}", library.display());
}
