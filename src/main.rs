/// Unlike the system's allocator, it gives the memory of a burst back within seconds.
#[global_allocator]
static ALLOCATOR: tikv_jemallocator::Jemalloc = tikv_jemallocator::Jemalloc;

fn main() -> std::process::ExitCode {
    respguard::cli::main()
}
