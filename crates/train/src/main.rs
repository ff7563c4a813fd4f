use std::process::ExitCode;

#[global_allocator]
static ALLOCATOR: rlhf_ops::Allocator = rlhf_ops::Allocator;

fn main() -> ExitCode {
    rlhf_train::run(&rlhf_train::command().get_matches())
}
