fn main() {
    let libtorch = std::env::var("DEP_LUTHIER_SHIM_LIBTORCH").expect("luthier-tensors names libtorch's folder");
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rustc-link-arg=-Wl,-rpath,{libtorch}");
}
