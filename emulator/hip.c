// As much of the HIP runtime as Triton's AMD back end calls. Launches go to `on_launch`, if set.

#include <stdint.h>
#include <string.h>

void (*on_launch)(void *function, unsigned x, unsigned y, unsigned z, void **arguments);

static int succeed(void) { return 0; }

static int get_function(intptr_t *function) {
  static intptr_t loaded;
  *function = ++loaded;
  return 0;
}

static int get_attribute(int *value, int attribute) {
  *value = attribute == 0 ? 1024 : 0;  // the most threads in a block
  return 0;
}

static int get_device_pointer(void **result, int attribute, void *pointer) {
  *result = pointer;
  return 0;
}

static int launch(void *function, unsigned x, unsigned y, unsigned z, unsigned threads_x,
                  unsigned threads_y, unsigned threads_z, unsigned lds, void *stream,
                  void **arguments) {
  if (on_launch) on_launch(function, x, y, z, arguments);
  return 0;
}

int hipDriverGetVersion(int *version) {
  *version = 70200000;
  return 0;
}

int hipGetProcAddress(const char *name, void **address) {
  *address = !strcmp(name, "hipModuleGetFunction")     ? (void *)get_function
             : !strcmp(name, "hipFuncGetAttribute")    ? (void *)get_attribute
             : !strcmp(name, "hipPointerGetAttribute") ? (void *)get_device_pointer
             : !strcmp(name, "hipModuleLaunchKernel")  ? (void *)launch
                                                       : (void *)succeed;
  return 0;
}
