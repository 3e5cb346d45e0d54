// cuda.bindings finds every function of the driver through this one, which asks Python.
extern "C" {
void* (*find_function)(const char* name, int version);

int cuGetProcAddress_v2(const char* name, void** found, int version, unsigned long long,
                        int* outcome) {
    *found = find_function(name, version);
    if (outcome) *outcome = !*found;
    return 0;
}
}
