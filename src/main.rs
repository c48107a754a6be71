fn main() -> std::process::ExitCode {
    respguard::cli::main()
}
