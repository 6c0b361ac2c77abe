<annotation>
<filename>00005.jpg</filename>
<size><width>64</width><height>64</height><depth>3</depth></size>
<object><name>square</name><bndbox><xmin>14</xmin><ymin>42</ymin><xmax>34</xmax><ymax>62</ymax></bndbox></object>
<object><name>triangle</name><bndbox><xmin>18</xmin><ymin>13</ymin><xmax>37</xmax><ymax>32</ymax></bndbox></object>
<object><name>square</name><bndbox><xmin>38</xmin><ymin>15</ymin><xmax>57</xmax><ymax>34</ymax></bndbox></object>
</annotation>
