// The floor for a launch: cuLaunchKernelEx from C, with four changing arguments.

typedef int (*Launch)(const void* config, void* function, void** parameters, void** extra);

int launch_loop(Launch launch, const void* config, void* function, void* first, void* second, int count) {
    int status = 0;
    for (int i = 0; i < count; ++i) {
        void *y = i % 2 ? first : second, *x = i % 2 ? second : first;
        float a = i * 1e-6f;
        int n = 1 + i % 32;
        void* parameters[] = {&y, &x, &a, &n};
        status |= launch(config, function, parameters, 0);
    }
    return status;
}
