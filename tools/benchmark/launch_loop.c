// The floor for a launch: cuLaunchKernelEx from C, with arguments that change at every launch.

typedef int (*Launch)(const void* config, void* function, void** parameters, void** extra);

// The kernel takes `pointer_count` pointers and then `integer_count` ints, at most 64 of each.
int launch_loop(Launch launch, const void* config, void* function, void** addresses, int pointer_count,
                int integer_count, int launches) {
    void *pointers[64], *parameters[128];
    int integers[64], status = 0;
    for (int i = 0; i < launches; ++i) {
        for (int k = 0; k < pointer_count; ++k) {
            pointers[k] = addresses[(i + k) % pointer_count];
            parameters[k] = &pointers[k];
        }
        for (int k = 0; k < integer_count; ++k) {
            integers[k] = 3 + 2 * (i + k);
            parameters[pointer_count + k] = &integers[k];
        }
        status |= launch(config, function, parameters, 0);
    }
    return status;
}
