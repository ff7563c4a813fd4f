//! CUDA C to machine code, by NVRTC, which needs no GPU and keeps its own cache of results.

use std::ffi::CString;

use anyhow::{Result, bail, ensure};
use cudarc::nvrtc::{result, sys};

/// `architecture` is the compute capability times ten.
pub fn compile(source: &str, architecture: i32) -> Result<Vec<u8>> {
    let text = CString::new(format!("{}{source}", include_str!("../prelude.cu")))?;
    let options = [
        &format!("--gpu-architecture=sm_{architecture}"),
        "--std=c++20",
        "--device-as-default-execution-space",
    ];
    // SAFETY: the program is used only until it is destroyed, and the image has the size that NVRTC gave.
    unsafe {
        ensure!(
            sys::is_culib_present(),
            "libnvrtc is not installed, or its folder is not in LD_LIBRARY_PATH"
        );
        let program = result::create_program(&text, None)?;
        if let Err(error) = result::compile_program(program, &options) {
            let log = result::get_program_log(program)?;
            bail!("NVRTC failed with {error}: {}", String::from_utf8_lossy(bytemuck::cast_slice(&log)));
        }
        let mut size = 0;
        sys::nvrtcGetCUBINSize(program, &raw mut size).result()?;
        let mut image = vec![0u8; size];
        sys::nvrtcGetCUBIN(program, image.as_mut_ptr().cast()).result()?;
        result::destroy_program(program)?;
        Ok(image)
    }
}
