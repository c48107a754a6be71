fn main() -> std::process::ExitCode {
    respguard::cli::main()
}

/// Unlike the system allocator, it gives the memory of a burst back.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;
