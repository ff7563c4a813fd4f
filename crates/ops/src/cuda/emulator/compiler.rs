//! Compiles kernels with the host's C++ compiler. Results are kept beside the running program.

use std::fs;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use libloading::Library;

use super::{Entry, kernels_in};

/// A fortified `longjmp` refuses to move between stacks. Hidden symbols keep each library's state its own.
const FLAGS: &str =
    "-std=c++20 -O2 -shared -fPIC -fno-strict-aliasing -fvisibility=hidden -U_FORTIFY_SOURCE -x c++";

pub fn entry(source: &str, name: &str) -> Result<Entry> {
    let exports: String = kernels_in(source).map(|kernel| format!("EXPORT({kernel})\n")).collect();
    let text = [include_str!("shim.h"), source, &exports].concat();
    let mut hasher = DefaultHasher::new();
    (FLAGS, &text).hash(&mut hasher);
    let folder = std::env::current_exe()?.with_file_name("emulated-kernels");
    let path = folder.join(format!("{:016x}.so", hasher.finish()));
    if !path.exists() {
        fs::create_dir_all(&folder)?;
        let draft = tempfile::tempdir_in(&folder)?;
        let (input, output) = (draft.path().join("kernels.cu"), draft.path().join("kernels.so"));
        fs::write(&input, text)?;
        let compiled = Command::new("c++").args(FLAGS.split(' ')).arg(input).arg("-o").arg(&output).output();
        let compiled = compiled.context("the emulator needs a C++ compiler named c++")?;
        ensure!(compiled.status.success(), "{}", String::from_utf8_lossy(&compiled.stderr));
        fs::rename(output, &path)?;
    }
    // SAFETY: the library is the one compiled above, it is never unloaded, and `EXPORT` gives this signature.
    unsafe { Ok(*Box::leak(Box::new(Library::new(&path)?)).get::<Entry>(format!("launch_{name}"))?) }
}
