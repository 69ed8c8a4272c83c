//! libibverbs keeps pointers into a provider for ever, so it must survive `dlclose`.

fn main() {
    println!("cargo::rustc-link-arg-cdylib=-Wl,-z,nodelete");
}
